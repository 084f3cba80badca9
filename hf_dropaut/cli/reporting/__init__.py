"""What a run tells people: its model card, its plots and its last lines."""
