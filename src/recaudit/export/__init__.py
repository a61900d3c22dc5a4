"""Take monitors, guards and fragile states out of recaudit."""
