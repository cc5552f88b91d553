"""The gateway: chat completions from the model in training, for agents that already exist."""
