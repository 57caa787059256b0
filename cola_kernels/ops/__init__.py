"""The operators behind the layers. They pick the back end."""
