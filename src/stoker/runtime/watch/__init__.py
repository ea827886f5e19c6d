"""The doctor's rules on a model that is served: on its engine's log, and on its speed."""
