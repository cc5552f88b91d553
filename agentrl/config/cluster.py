"""Recipe keys for where the parts of a run are placed."""

from agentrl.config.section import Section


class ClusterConfig(Section):
    pass
