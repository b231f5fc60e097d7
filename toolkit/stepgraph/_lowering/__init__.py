"""The second level: one kind of run of a program, as it will run on a device and a mesh.

`pipeline.py` has the stages. This package knows no op of ours: an op's folder registers the passes
and the plain meanings of its own kernels.
"""
