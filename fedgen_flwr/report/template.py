"""The page's Jinja template. It is a module because a Flower bundle drops .html files."""

BODY = """\
{% macro content(block) %}
{% if block.rows %}<div class="scroll"><table>
<tr>{% for heading in block.header %}<th>{{ heading }}</th>{% endfor %}</tr>
{% for row in block.rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table></div>{% endif %}
{% for line in block.lines %}<p>{{ line }}</p>
{% endfor %}{% endmacro %}
<p>{{ description }}</p>
{% for sentence in guarantee %}<p class="finding">{{ sentence }}</p>
{% endfor %}
{% if certificates.rows or certificates.lines %}
<details><summary>All certificates</summary>{{ content(certificates) }}</details>{% endif %}
<p class="finding">{{ finding }}</p>
{% for warning in warnings %}<p class="warning">{{ warning }}</p>
{% endfor %}
{% for image in images %}
<figure><img alt="{{ image.caption }}" src="data:image/png;base64,{{ image.data }}"
width="{{ image.width }}"><figcaption>{{ image.caption }}</figcaption></figure>
{% endfor %}
{% for block in blocks if block.rows or block.lines %}
<h2>{{ block.title }}</h2>{{ content(block) }}{% endfor %}
"""

PAGE = (
    """\
<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ name }} · FedGen</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: white;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1rem; font-weight: 500; color: #57606a; }
h2 { font-size: 1.1rem; margin: 2rem 0 .5rem; }
.finding { font-size: 1.3rem; line-height: 1.4; }
.warning { background: #fff4d6; padding: .5rem .8rem; border-radius: 4px; }
figure { margin: 1.5rem 0; } img { max-width: 100%; }
figcaption { color: #57606a; font-size: .9rem; }
.scroll { overflow: auto; max-height: 42rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: .9rem; }
th, td { padding: .2rem 1.1rem .2rem 0; text-align: left; border-bottom: 1px solid #e4e7eb; }
th { position: sticky; top: 0; background: white; }
pre { background: #f4f6f8; padding: .8rem; overflow: auto; }
</style></head><body>
<h1>FedGen · {{ name }}</h1>
"""
    + BODY
    + """\
{% if repeat %}<h2>How to repeat it</h2>
<pre>{{ repeat.command }}</pre>
<p>{{ repeat.provenance }}</p>
<details><summary>The whole configuration</summary>
<pre>{{ repeat.configuration }}</pre></details>
{% endif %}</body></html>
"""
)
