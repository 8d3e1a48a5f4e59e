"""Kinds of file, whatever they label: text, JSON, XML, spreadsheets and archives."""
