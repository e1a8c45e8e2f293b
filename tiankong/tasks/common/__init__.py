"""What the tasks on windows of text share."""
