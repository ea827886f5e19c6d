"""The one way from a model's settings to an engine's command line.

Read in this order:

    config.py    `ModelConfig`: every setting, typed, with who chose its value and why.
    sources.py   Flags, variables, presets, Modelfiles and requests each give a partial config,
                 and `resolve` puts them in order of precedence.
    gather.py    `plan_model` reads the facts about the model and the machine, for the planner.
    planner.py   `plan_launch` fills what is unset; context.py chooses the context size.
    render.py    `render` writes the planned config as the flags of one engine.

The planner and all that it calls are pure.
"""
