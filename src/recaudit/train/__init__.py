"""PPO training of walkers and their fine-tuned variants."""
