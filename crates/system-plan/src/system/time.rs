//! A VM's or a component's claim on its core.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::error::Source;
use crate::{Error, Spanned};

const DEFAULT_PRIORITY: u8 = 10;
const HIGHEST_PRIORITY: u8 = 20;
const DEFAULT_PERIOD: Duration = Duration::from_millis(10);
const LONGEST_PERIOD: Duration = Duration::from_secs(10);
/// Less would go on switching to the thread and away from it.
const LEAST_BUDGET: Duration = Duration::from_micros(100);

/// A time with its unit, or zero for "off".
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[schemars(description = "A time with its unit, such as \"500us\", \"2ms\" or \"10s\".")]
#[serde(try_from = "String")]
pub struct Time(pub Duration);

impl TryFrom<String> for Time {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "off" => Ok(Self(Duration::ZERO)),
            time => humantime::parse_duration(time).map(Self).map_err(|_| {
                format!("`{text}` is not a time; write one like \"500us\", \"2ms\" or \"10s\"")
            }),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Schedule {
    pub priority: u8,
    /// In microseconds: how long it may run in each period.
    pub budget: Option<Spanned<u32>>,
    pub period: u32,
}

impl Schedule {
    pub fn is_default(&self) -> bool {
        self.priority == DEFAULT_PRIORITY && self.budget.is_none()
    }

    pub(super) fn read(
        source: &Source,
        priority: &Option<Spanned<u8>>,
        [budget, period]: [&Option<Spanned<Time>>; 2],
        threads: usize,
    ) -> Result<Self, Error> {
        if let Some(priority) = priority.as_ref().filter(|it| *it.get_ref() > HIGHEST_PRIORITY) {
            return Err(source.at(priority, format!("a priority is from 0 to {HIGHEST_PRIORITY}")));
        } else if let Some(period) =
            period.as_ref().filter(|it| budget.is_none() || it.get_ref().0 > LONGEST_PERIOD)
        {
            return Err(source.at(
                period,
                format!("`period` goes with `budget`, and is at most {LONGEST_PERIOD:?}"),
            ));
        }
        let period = period.as_ref().map_or(DEFAULT_PERIOD, |it| it.get_ref().0);
        let least = LEAST_BUDGET * u32::try_from(threads).unwrap_or(1);
        if let Some(budget) =
            budget.as_ref().filter(|it| !(least..period).contains(&it.get_ref().0))
        {
            let reason = match threads {
                1 => String::new(),
                _ => format!("; {threads} vCPUs on one core divide it"),
            };
            return Err(source.at(
                budget,
                format!(
                    "this budget must be at least {least:?}, and less than its period, {period:?}{reason}"
                ),
            ));
        }
        let micros = |time: Duration| u32::try_from(time.as_micros()).unwrap_or(u32::MAX);
        Ok(Self {
            priority: priority.as_ref().map_or(DEFAULT_PRIORITY, |it| *it.get_ref()),
            budget: budget.as_ref().map(|it| Spanned::new(it.span(), micros(it.get_ref().0))),
            period: micros(period),
        })
    }
}

/// A VM or a component, on one core.
#[derive(Clone, Copy)]
pub struct Claim<'a> {
    pub name: &'a str,
    pub core: u8,
    pub schedule: &'a Schedule,
}

impl Claim<'_> {
    pub fn can_delay(&self, other: &Self) -> bool {
        self.name != other.name
            && self.core == other.core
            && self.schedule.priority >= other.schedule.priority
    }
}

/// Refuses a budget that those ahead of it on its core can leave no room for.
pub(super) fn check_budgets(source: &Source, claims: &[Claim]) -> Result<(), Error> {
    for claim @ &Claim { core, schedule: own, .. } in claims {
        let Some(budget) = &own.budget else { continue };
        let ahead = claims.iter().filter(|other| other.can_delay(claim));
        let ahead = ahead.map(|other| (other.name, other.schedule));
        if let Some((other, _)) =
            ahead.clone().find(|(_, other)| other.priority > own.priority && other.budget.is_none())
        {
            return Err(source.at(budget, format!("this budget cannot be met: {other} has a higher priority on core {core}, and no budget")));
        }
        let ahead: Vec<_> = ahead
            .filter_map(|(name, it)| Some((name, *it.budget.as_ref()?.get_ref(), it.period)))
            .collect();
        // Response-time analysis: when the budget is complete if all the others start with it.
        let needed = |time: u32| {
            ahead.iter().fold(*budget.get_ref(), |sum, &(_, budget, period)| {
                sum.saturating_add(time.div_ceil(period).saturating_mul(budget))
            })
        };
        let mut time = *budget.get_ref();
        while time <= own.period && needed(time) != time {
            time = needed(time);
        }
        if time > own.period {
            let names: Vec<&str> = ahead.iter().map(|other| other.0).collect();
            return Err(source.at(
                budget,
                format!(
                    "this budget cannot be met: on core {core} there is no room for it beside {}",
                    names.join(" and ")
                ),
            ));
        }
    }
    Ok(())
}
