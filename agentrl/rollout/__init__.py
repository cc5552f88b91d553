"""Playing episodes: agents, chat-to-token rendering and the AgentLoop."""
