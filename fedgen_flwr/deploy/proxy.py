"""The configuration of the nginx that stands between the sites and the SuperLink."""

from string import Template

# Certificates are found beside this file, and everything else under nginx's prefix.
NGINX_CONF = Template("""\
# Flower serves its fleet, control and runtime routes on one port, and authenticates only the
# first. Whoever reaches the control routes can start any study, so only /v1/fleet/ passes.
daemon off;
# This counts only if root starts the container: with no capabilities, nginx can become no other.
user root;
pid nginx.pid;
error_log stderr warn;
events {}

http {
    access_log off;
    server_tokens off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;

    upstream superlink {
        server 127.0.0.1:$control_port max_fails=0;
        keepalive 16;
        keepalive_timeout 4s;  # the SuperLink closes an idle connection after 5
    }

    server {
        listen $port ssl;
        ssl_protocols TLSv1.2 TLSv1.3;
        ssl_certificate server.pem;
        ssl_certificate_key server.key;

        location ~ "^/v1/fleet/[A-Za-z0-9/_-]+$$" {
            # Pass on the very path that was matched, and not the one that the site spelt.
            proxy_pass https://superlink$$uri;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_ssl_verify on;
            proxy_ssl_name localhost;
            proxy_ssl_trusted_certificate ca.crt;
            proxy_buffering off;
            proxy_request_buffering off;
            client_max_body_size 256m;
        }

        location / {
            return 403;
        }
    }
}
""")
