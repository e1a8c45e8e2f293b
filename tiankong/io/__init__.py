"""Reading and writing text, JSON and tables; downloads and terminal output."""
