"""The one way from a model's settings to an engine's command line.

    sources.py   Flags, variables, presets, Modelfiles and requests each give a partial
                 `ModelConfig` (config.py), and `resolve` puts them in order of precedence.
    planner.py   `plan_launch` fills what is unset, for this model and this machine.
    render.py    `render` writes the planned config as the flags of one engine.

gather.py reads the facts that the planner needs from files and hardware. All else here is pure.
"""
