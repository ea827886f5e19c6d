"""The one way from a model's settings to an engine's command line.

Read in this order:

    config.py    `ModelConfig`: every setting, typed, with who chose its value and why.
    sources.py   Flags, variables, presets, Modelfiles and requests each give a partial config,
                 and `resolve` puts them in order of precedence.
    gather.py    `plan_as_tuned` adds tuned values, and `plan_model` reads the facts about the
                 model and the machine, for the planner.
    planner.py   `plan_launch` fills what is unset; context.py chooses the context size.
    plan.py      `LaunchPlan` is the result. Its `command` has render.py write the config as flags.

The planner and all that it calls are pure.
"""
