"""The API's route handlers, one module per resource. `server/app.py` assembles them."""
