"""The generated files that are not data: nginx's configuration, start scripts and systemd units."""

import ipaddress
from contextlib import suppress

from floa_app.deploy.party import Config

LARGEST_REQUEST_MB = 8  # Flower sends arrays in pieces of 5 MiB

START_SCRIPT = """\
#!/bin/sh
exec floa deploy start "$(dirname "$0")" "$@"
"""


def nginx_configuration(server: Config) -> str:
    host, _, port = server.address.rpartition(":")
    listen = f"127.0.0.1:{port}" if _is_loopback(host) else port
    temporary = "\n".join(
        f"    {kind}_temp_path flwr/nginx;"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    return f"""\
# Written from party.toml each time the server starts. Paths are relative to this folder.
daemon off;
pid flwr/nginx.pid;
events {{}}
http {{
    access_log off;
    server_tokens off;
{temporary}
    limit_conn_zone $binary_remote_addr zone=nodes:1m;
    server {{
        listen {listen} ssl;
        ssl_certificate server.crt;
        ssl_certificate_key server.key;
        ssl_protocols TLSv1.2 TLSv1.3;
        limit_conn nodes 256;
        client_max_body_size {LARGEST_REQUEST_MB}m;
        client_body_buffer_size {LARGEST_REQUEST_MB}m;

        # Only the server's operator adds and removes nodes.
        location ~ ^/v1/fleet/(un)?register-node$ {{ return 403; }}
        location ~ ^/v1/fleet/[a-z-]+$ {{
            proxy_pass https://127.0.0.1:{server.port}$uri;
            proxy_http_version 1.1;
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
    # A server that has finished stays down; a node waits for the next run.
    restart = "on-failure\nRestartPreventExitStatus=2" if config.role == "server" else "always"
    # A run that ended as failed fails again at once, and is not to be started for ever.
    limit = "StartLimitIntervalSec=600\nStartLimitBurst=5\n" if config.role == "server" else ""
    return f"""\
[Unit]
Description=FL-OA {config.role} {config.name}
Wants=network-online.target
After=network-online.target
{limit}
[Service]
User=floa
ExecStart=/opt/floa/venv/bin/floa deploy start /opt/floa/{config.name}
Restart={restart}
RestartSec=10
NoNewPrivileges=true
PrivateTmp=true
ProtectSystem=strict
ReadWritePaths=/opt/floa/{config.name}

[Install]
WantedBy=multi-user.target
"""


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
