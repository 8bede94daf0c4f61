"""The edge of the package: flags come in, and events go out as text and progress bars."""
