"""What stepgraph needs of transformers beyond its public interface."""
