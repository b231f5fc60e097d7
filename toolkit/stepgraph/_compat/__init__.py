"""What stepgraph needs of torch beyond its public interface."""
