"""GAIA2 search scenarios, on Meta's ARE. These modules run in ARE's Python, without AgentRL."""
