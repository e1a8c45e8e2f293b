"""Extract the text of HTML, PDF and DOCX files."""
