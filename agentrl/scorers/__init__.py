"""What credit needs from models. A scorer writes it on the turns, in place of what was there."""

from agentrl.scorers.probes import Models, Probe, Scored

__all__ = ["Models", "Probe", "Scored"]
