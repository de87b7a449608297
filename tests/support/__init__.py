"""What the tests share: model builders, oracles, fake devices and generators of cases."""
