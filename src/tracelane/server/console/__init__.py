"""The web console. It renders pages and submits forms; the business rules are in the packages below `server`."""
