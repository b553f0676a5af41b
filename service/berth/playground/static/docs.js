// For /docs on a server with API keys. The open schema names no model, so once the user has given a
// key, this loads the schema whose examples name that key's models. `ui` is Swagger UI.

import { authorizationOf } from "./api.js";

let shownFor; // The key whose schema is on show.

async function followKey() {
  const key = ui.authSelectors.authorized()?.getIn(["key", "value"]);
  if (key === shownFor) return;
  shownFor = key;
  const headers = key ? { Authorization: authorizationOf(key) } : {};
  const own = key && (await fetch("openapi-for-key.json", { headers }).catch(() => undefined));
  const schema = await (own?.ok ? own : await fetch("openapi.json")).text();
  if (key === shownFor) ui.specActions.updateSpec(schema);
}

ui.getStore().subscribe(followKey);
