"""Post-training for language models. README.md lists the public surface; every module here is internal."""
