"""Finding, checking and writing the files that make up a checkpoint."""
