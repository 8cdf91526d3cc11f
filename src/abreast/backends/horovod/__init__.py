"""Horovod as the transport between processes, and horovodrun as their launcher."""
