"""Recognise and localise objects in photographs, from labels on whole images."""
