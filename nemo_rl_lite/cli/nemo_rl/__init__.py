"""Converts NeMo RL's config files to ours."""
