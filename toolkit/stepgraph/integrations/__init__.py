"""Trainers of other libraries, made to train through `sg.TrainStep`.

Each module needs its library: `stepgraph.integrations.transformers` and `.lightning`.
"""
