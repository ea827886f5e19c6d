"""The one way from a model's settings to an engine's command line.

Read in this order:

    config.py    `ModelConfig`: every setting, typed, with who chose its value and why.
    sources.py   Requests, flags, variables, presets and Modelfiles each give a partial config,
                 and `resolve` puts them in order of precedence.
    gather.py    `plan_as_tuned` reads the facts about the model and the machine, for the planner.
    planner.py   `plan_launch` fills what is unset, such as the context size. It is pure.
    plan.py      `LaunchPlan` is the result, and its `command` writes the config as flags.

The rest serves those:

    Reading settings   values.py, flags.py, sections.py (the router's INI file), preset/
    Gathering facts    survey.py (the machine), template.py, failures.py, sketch.py (absent models)
    Choosing           candidates.py, placement.py, speculation.py, tuning.py, explain.py
    Sizing             memory.py, architectures.py
"""
