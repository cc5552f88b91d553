"""Written chats for supervised fine-tuning: read from files, and turned into episodes."""
