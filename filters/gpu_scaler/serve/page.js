// Keeps the page up to date while it can be seen, and sends the presses of its buttons.
const base = location.origin + location.pathname.replace(/\/$/, '');
const element = id => document.getElementById(id);
const shown = {};
let historyVersion = element('history').dataset.version, saidTimer, latestAsked = 0;

async function ask(path, seconds, options) {
  const response = await fetch(base + path, {signal: AbortSignal.timeout(seconds * 1000), ...options});
  const answer = await response.json();
  if (!response.ok) throw new RangeError(answer.error);
  return answer;
}

// The focus stays on its control, or else goes to what has taken that one's place.
function show(id, html) {
  if (shown[id] === html) return;
  const part = element(id), focused = document.activeElement;
  const controls = () => [...part.querySelectorAll('button, input, summary')];
  const place = controls().indexOf(focused);
  part.innerHTML = shown[id] = html;
  showTimes(part);
  if (place < 0) return;
  const same = controls().find(each => each.ariaLabel && each.ariaLabel === focused.ariaLabel);
  (same ?? controls()[place] ?? controls().at(-1))?.focus({preventScroll: true});
}

async function showHistory() {
  const html = await ask('/history', 60), part = element('history');
  const span = part.querySelector(':checked')?.id, isOpen = part.querySelector('details')?.open;
  const scrolled = part.querySelector('details div')?.scrollTop;
  show('history', html);
  if (span && element(span)) element(span).checked = true;
  if (isOpen && part.querySelector('details')) {
    part.querySelector('details').open = true;
    part.querySelector('details div').scrollTop = scrolled;
  }
}

async function refresh() {
  const asked = ++latestAsked;
  let trouble = '';
  try {
    const now = await ask('/now', 10);
    if (asked !== latestAsked) return;
    for (const [id, html] of Object.entries(now.parts)) show(id, html);
    if (now.history !== historyVersion) showHistory().catch(() => historyVersion = '');
    historyVersion = now.history;
  } catch (error) {
    const cause = error instanceof RangeError ? error.message : 'Check that it is running';
    trouble = `This page has lost gpu-scaler serve, so it shows the past. ${cause}.`;
  }
  if (element('lost').textContent !== trouble) element('lost').textContent = trouble;
  element('lost').hidden = !trouble;
  document.body.classList.toggle('stale', !!trouble);
}

function say(text, seconds) {
  element('said').textContent = text;
  clearTimeout(saidTimer);
  saidTimer = setTimeout(() => element('said').textContent = '', seconds * 1000);
}

document.addEventListener('click', async event => {
  const button = event.target.closest('button');
  if (!button) return;
  say(`${button.ariaLabel} ...`, 120);
  const options = {method: 'POST', headers: {'Content-Type': 'application/json'}, body: JSON.stringify(button.dataset)};
  try {
    say((await ask('/v1/press', 120, options)).answer, 10);
  } catch (error) {
    say(error instanceof RangeError ? `Nothing was done: ${error.message}` : 'gpu-scaler serve did not answer.', 20);
  }
  refresh();
});

// The history has moved on while nobody was looking.
document.addEventListener('visibilitychange', () => historyVersion = '');

(async () => {
  for (;;) {
    await new Promise(done => setTimeout(done, 500));
    if (!document.hidden) await refresh();
  }
})();
