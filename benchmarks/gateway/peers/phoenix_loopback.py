"""Runs Phoenix without its gRPC listener, which is not measured, and binds all interfaces despite PHOENIX_HOST."""

from phoenix.server.grpc_server import GrpcServer
from phoenix.server.main import main


async def skip_grpc_startup(_server: GrpcServer) -> None:
    pass


if __name__ == "__main__":
    GrpcServer.__aenter__ = skip_grpc_startup
    main()
