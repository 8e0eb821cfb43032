"""What a step is, and the one rule by which it fails. Nothing here knows a framework."""
