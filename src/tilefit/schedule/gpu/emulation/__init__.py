"""What a device lacks, rewritten in what it has."""
