"""What few users need. The core loads these by name, through registry.py, and never imports them."""
