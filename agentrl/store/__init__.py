"""What a run keeps on disk: its folder, checkpoints and episodes, each with a format version."""
