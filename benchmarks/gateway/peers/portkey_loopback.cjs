// Binds Portkey to loopback. It has no option for its bind address, and would be an open proxy on all interfaces.
const { Server } = require("node:net");

const originalListen = Server.prototype.listen;
Server.prototype.listen = function (port, _host, onListening) {
  return originalListen.call(this, port, "127.0.0.1", onListening);
};
