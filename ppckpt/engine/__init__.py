"""Between a running job and the store: what a save captures, and how a resume fits it back."""
