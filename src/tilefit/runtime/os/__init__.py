"""All that the runtime needs of the operating system. A port to another one starts here."""
