"""What credit needs from models. A scorer writes it on the turns, in place of what was there."""
