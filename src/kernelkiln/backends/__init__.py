"""The built-in back ends, registered as a vendor would register one. Private."""
