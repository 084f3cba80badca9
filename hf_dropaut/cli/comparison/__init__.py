"""`hf-dropaut compare`: several kinds of dropout, over several seeds, through the one training loop."""
