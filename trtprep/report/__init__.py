"""What a run did and found: one data model, and its views."""
