"""From text to rows of tokens: reading files, tokenising, and laying tokens out for a model."""
