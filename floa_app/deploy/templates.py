"""The generated files that are not data: nginx's configuration, start scripts and systemd units."""

import ipaddress
import socket
from contextlib import suppress

from floa_app.deploy.party import Config, Party

LARGEST_REQUEST_MB = 8  # Flower sends arrays in pieces of 5 MiB
DOWNLOADS = "cache"
_CONNECTIONS_A_NODE = 4

NO_TELEMETRY = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_NO_TELEMETRY = " ".join(f"{name}={value}" for name, value in NO_TELEMETRY.items())

START_SCRIPT = f"""\
#!/bin/sh
export {_NO_TELEMETRY}
exec floa deploy start "$(dirname "$0")" "$@"
"""


def write_nginx(server: Party, nodes: int = 0) -> bool:
    """Bring `nginx.conf` up to date, and return whether that changed it."""
    path, text = server.folder / "nginx.conf", nginx_configuration(server.config, nodes)
    if changed := not path.exists() or path.read_text(encoding="utf-8") != text:
        path.write_text(text, encoding="utf-8")
    return changed


def nginx_configuration(server: Config, nodes: int = 0) -> str:
    """A proxy that passes only the Fleet API, with room for all `nodes` behind one address."""
    listen = "\n".join(f"        listen {own} ssl backlog=4096;" for own in _listening(server))
    from_one = max(256, 1 << (_CONNECTIONS_A_NODE * nodes).bit_length())
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    temporary = "\n".join(f"    {kind}_temp_path flwr/nginx;" for kind in kinds)
    return f"""\
# Written from party.toml each time the server starts. Paths are relative to this folder.
daemon off;
pid flwr/nginx.pid;
events {{ worker_connections {max(4096, 4 * from_one)}; }}
http {{
    access_log off;
    server_tokens off;
{temporary}
    limit_conn_zone $binary_remote_addr zone=nodes:1m;
    upstream superlink {{
        server 127.0.0.1:{server.port};
        keepalive 64;
        keepalive_timeout 3s;  # the SuperLink hangs up after five
    }}
    server {{
{listen}
        ssl_certificate server.crt;
        ssl_certificate_key server.key;
        ssl_protocols TLSv1.2 TLSv1.3;
        limit_conn nodes {from_one};
        client_max_body_size {LARGEST_REQUEST_MB}m;
        client_body_buffer_size {LARGEST_REQUEST_MB}m;

        # Only the server's operator adds and removes nodes.
        location ~ ^/v1/fleet/(un)?register-node$ {{ return 403; }}
        location ~ ^/v1/fleet/[a-z-]+$ {{
            proxy_pass https://superlink$uri;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_max_temp_file_size 0;
            proxy_ssl_verify on;
            proxy_ssl_name localhost;
            proxy_ssl_trusted_certificate ca.crt;
        }}
        # The Control API has no authentication, so it must stay out of reach.
        location / {{ return 403; }}
    }}
}}
"""


def systemd_unit(config: Config) -> str:
    """The party's systemd unit, for a folder in `/opt/floa`."""
    # A server that has finished stays down; a node waits for the next run.
    restart = "on-failure\nRestartPreventExitStatus=2" if config.role == "server" else "always"
    # A run that ended as failed fails again at once, and is not to be started for ever.
    limit = "StartLimitIntervalSec=600\nStartLimitBurst=5\n" if config.role == "server" else ""
    is_privileged = config.role == "server" and config.public_port < 1024
    low_port = "AmbientCapabilities=CAP_NET_BIND_SERVICE\n" if is_privileged else ""
    # Nothing else is writable, and a pretrained model is downloaded into the user's cache.
    cache = f"/opt/floa/{config.name}/{DOWNLOADS}"
    return f"""\
[Unit]
Description=FL-OA {config.role} {config.name}
Wants=network-online.target
After=network-online.target
{limit}
[Service]
User=floa
UMask=0077
Environment={_NO_TELEMETRY}
Environment=XDG_CACHE_HOME={cache} HF_HOME={cache}/huggingface TORCH_HOME={cache}/torch
ExecStart=/opt/floa/venv/bin/floa deploy start /opt/floa/{config.name}
Restart={restart}
RestartSec=10
KillMode=mixed
{low_port}NoNewPrivileges=true
PrivateTmp=true
ProtectSystem=strict
ReadWritePaths=/opt/floa/{config.name}

[Install]
WantedBy=multi-user.target
"""


def _listening(server: Config) -> list[str]:
    host, port = server.endpoint[0], server.public_port
    if is_loopback(host):
        return [f"[::1]:{port}" if ":" in host else f"127.0.0.1:{port}"]
    has_ipv6 = ":" in host or socket.has_dualstack_ipv6()
    return [str(port), f"[::]:{port}"] if has_ipv6 else [str(port)]


def is_loopback(host: str) -> bool:
    """Whether `host` is a loopback address or `localhost`."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
