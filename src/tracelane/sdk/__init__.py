"""The tracing SDK: it instruments an application, and exports its spans to the gateway."""
