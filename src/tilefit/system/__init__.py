"""All that files and the runtime need of the operating system. A port to another starts here."""
