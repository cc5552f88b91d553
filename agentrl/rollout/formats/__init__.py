"""How a model's chats are spelled: its template, its reasoning and its tool calls."""
