"""The gateway: the model in training behind OpenAI's and Anthropic's APIs, for existing agents."""
