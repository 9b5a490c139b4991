// Reads and writes the console's addresses. They are all in the fragment, such as `#/runs/ID/changes?path=/src`.

export function currentRoute() {
  const [, path, query] = /^#?([^?]*)\??(.*)$/.exec(location.hash);
  return { parts: path.split("/").filter(Boolean).map(decode), query: new URLSearchParams(query) };
}

/** Return the address of a page. Empty parts, and empty values in the query, are left out. */
export function link(parts, query = {}) {
  const search = String(new URLSearchParams([...new URLSearchParams(query)].filter(([, value]) => value)));
  return `#/${parts.filter(Boolean).map(encodeURIComponent).join("/")}${search && `?${search}`}`;
}

/** Call `show` now and at each change of address, until `signal` aborts. Its own signal aborts at the next call. */
export function followRoute(signal, show) {
  let controller;
  const update = () => {
    controller?.abort();
    controller = new AbortController();
    show(currentRoute(), AbortSignal.any([signal, controller.signal]));
  };
  addEventListener("hashchange", update, { signal });
  update();
}

function decode(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}
