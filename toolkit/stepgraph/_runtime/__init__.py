"""Running programs: state, back ends, process groups and checkpoints. It knows no pass."""
